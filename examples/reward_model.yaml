# A reward model from preference pairs, on one 40 GB card or more. GRPO takes the result as its --reward_model.
#   zerotune plan --config examples/reward_model.yaml --ranks 1 --gpu a100-40gb
#   deepspeed finetune.py --config examples/reward_model.yaml
model_name: Qwen/Qwen2.5-1.5B-Instruct
dataset_name: trl-lib/ultrafeedback_binarized
output_dir: runs/reward
objective: reward
batch_size: 64
num_train_epochs: 1
eval_steps: 200
