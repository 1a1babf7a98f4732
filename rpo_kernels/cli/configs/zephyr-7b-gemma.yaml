# The paper's zephyr-7b-gemma run, with the values of its authors' Alignment Handbook recipe.
# Run it with --deepspeed zero3, which shards the model.
model_name_or_path: HuggingFaceH4/zephyr-7b-gemma-sft-v0.1
dtype: bfloat16
dataset_name: argilla/dpo-mix-7k
max_length: 1024

sft_reduction: sum
eta: 0.005
beta: 0.05

learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 2
# 128 pairs an update on 8 GPUs
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
per_device_eval_batch_size: 1
eval_strategy: steps
eval_steps: 100
output_dir: outputs/zephyr-7b-gemma-rpo
