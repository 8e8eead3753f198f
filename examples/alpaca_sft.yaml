# Instruction tuning on Alpaca.
#   deepspeed finetune.py --config examples/alpaca_sft.yaml
model_name: Qwen/Qwen2.5-1.5B
dataset_name: tatsu-lab/alpaca
output_dir: runs/alpaca
batch_size: 128
num_train_epochs: 3
learning_rate: 2e-5
warmup: 0.03
gradient_checkpointing: auto
eval_steps: 200
