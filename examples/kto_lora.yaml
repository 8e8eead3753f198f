# KTO with LoRA, from answers that are labelled good or bad, on one 24 GB card or more.
#   zerotune plan --config examples/kto_lora.yaml --ranks 1 --gpu 4090
#   deepspeed finetune.py --config examples/kto_lora.yaml
model_name: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: trl-lib/kto-mix-14k
output_dir: runs/kto
objective: kto
lora_r: 16
batch_size: 32
num_train_epochs: 1
eval_steps: 100
