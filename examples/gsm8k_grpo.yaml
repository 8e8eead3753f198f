# GRPO with LoRA on grade-school maths, on one 40 GB card or more. Run it from the repository's root.
#   zerotune plan --config examples/gsm8k_grpo.yaml --ranks 1 --gpu a100-40gb
#   deepspeed finetune.py --config examples/gsm8k_grpo.yaml
model_name: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: openai/gsm8k::config=main
apply_chat_template: true
output_dir: runs/gsm8k
reward_funcs: [examples/gsm8k_reward.py:is_correct]
num_generations: 8
num_generations_eval: 1
max_completion_length: 384
batch_size: 16
max_steps: 500
lora_r: 16
eval_steps: 50
