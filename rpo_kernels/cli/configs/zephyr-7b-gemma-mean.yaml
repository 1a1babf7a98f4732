# The paper's Appendix F, with the values that its authors' OpenRLHF script sets. The schedule is TRL's default.
# Run it with --deepspeed zero3, which shards the model.
model_name_or_path: HuggingFaceH4/zephyr-7b-gemma-sft-v0.1
dtype: bfloat16
dataset_name: argilla/dpo-mix-7k
max_length: 1024

sft_reduction: mean
eta: 0.2
beta: 0.5

learning_rate: 5.0e-7
num_train_epochs: 2
# 128 pairs an update on 8 GPUs
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
eval_strategy: steps
eval_steps: 50
output_dir: outputs/zephyr-7b-gemma-rpo-mean
