# Magicoder on a mixture of experts, with its router's balancing loss, on two nodes of eight 80 GB cards.
#   zerotune plan --config examples/magicoder_moe.yaml --ranks 16 --gpu h100
model_name: Qwen/Qwen3-30B-A3B-Base
dataset_name: ise-uiuc/Magicoder-OSS-Instruct-75K
output_dir: runs/magicoder-moe
batch_size: 256
num_train_epochs: 2
learning_rate: 1e-5
max_eval_examples: 512
eval_steps: 100
# To train only the routers:
# trainable: 'mlp\.gate\.'
