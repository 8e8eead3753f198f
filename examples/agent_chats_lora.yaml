# LoRA on chats with tool calls, on one 24 GB card or more. Rows that list the same tools share them as a prefix.
#   zerotune plan --config examples/agent_chats_lora.yaml --ranks 1 --gpu 4090
#   deepspeed finetune.py --config examples/agent_chats_lora.yaml
model_name: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: llamafactory/glaive_toolcall_en
output_dir: runs/agent
lora_r: 16
batch_size: 32
num_train_epochs: 2
eval_steps: 20
keep_best: true
