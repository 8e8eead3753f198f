# Full DPO of a 1.5B model, on one 40 GB card or more.
#   zerotune plan --config examples/dpo_1b.yaml --ranks 1 --gpu a100-40gb
#   deepspeed finetune.py --config examples/dpo_1b.yaml
model_name: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: HuggingFaceH4/ultrafeedback_binarized::split=train_prefs
output_dir: runs/dpo-1b
objective: dpo
batch_size: 64
num_train_epochs: 1
learning_rate: 5e-7
lr_scheduler: cosine
min_lr: 1e-7
warmup: 0.1
adam_betas: [0.9, 0.95]
eval_steps: 200
