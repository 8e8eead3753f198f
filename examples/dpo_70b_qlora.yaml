# DPO of a 70B model on four 80 GB cards, from a CSV with the columns prompt, chosen and rejected.
# The Llama models are gated: accept their license on the Hub, and run `hf auth login`.
#   zerotune plan --config examples/dpo_70b_qlora.yaml --ranks 4 --gpu h100
#   deepspeed --num_gpus 4 finetune.py --config examples/dpo_70b_qlora.yaml
model_name: meta-llama/Llama-3.1-70B-Instruct
dataset_name: pairs.csv
apply_chat_template: true
output_dir: runs/dpo-70b
objective: dpo
load_in_4bit: true
lora_r: 16
optimizer: adamw_8bit
batch_size: 32
num_train_epochs: 3
checkpoint_epochs: 1
keep_checkpoints: 3
sample_prompts: prompts.csv
