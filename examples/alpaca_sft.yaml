# Instruction tuning on Alpaca, on one 40 GB card or more.
#   zerotune plan --config examples/alpaca_sft.yaml --ranks 1 --gpu a100-40gb
#   deepspeed finetune.py --config examples/alpaca_sft.yaml
model_name: Qwen/Qwen2.5-1.5B
dataset_name: tatsu-lab/alpaca
output_dir: runs/alpaca
batch_size: 128
num_train_epochs: 3
learning_rate: 2e-5
warmup: 0.03
eval_steps: 200
