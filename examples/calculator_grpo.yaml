# A small model learns to use a calculator, in minutes on a CPU. Run it from the repository's root.
#   python examples/calculator.py > products.jsonl
#   zerotune train --config examples/calculator_grpo.yaml
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: products.jsonl
output_dir: runs/calculator
tools: [examples/calculator.py:multiply]
reward_funcs: [examples/calculator.py:is_right]
max_tool_calling_iterations: 2
max_completion_length: 56
num_generations: 8
batch_size: 4
max_steps: 6
learning_rate: 1.0e-5
lr_scheduler: constant
warmup: 0
eval_fraction: 0.1
num_generations_eval: 4
save_rollouts: true
