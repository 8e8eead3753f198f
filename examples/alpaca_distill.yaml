# A 1B model learns from a 70B one on Alpaca's answers, on eight 80 GB cards. The two are never loaded together.
# The Llama models are gated: accept their license on the Hub, and run `hf auth login`.
#   zerotune plan --config examples/alpaca_distill.yaml --ranks 8 --gpu h100
#   deepspeed finetune.py --config examples/alpaca_distill.yaml
model_name: meta-llama/Llama-3.2-1B-Instruct
teacher_model: meta-llama/Llama-3.1-70B-Instruct
dataset_name: tatsu-lab/alpaca
apply_chat_template: true
output_dir: runs/distill
batch_size: 128
num_train_epochs: 3
eval_steps: 200
