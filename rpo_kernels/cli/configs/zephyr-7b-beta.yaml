# The paper's zephyr-7b-beta run, with the values of its authors' Alignment Handbook recipe.
# Run it with --deepspeed zero3, which shards the model.
model_name_or_path: HuggingFaceH4/mistral-7b-sft-beta
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
dataset_test_split: test_prefs
max_length: 1024

sft_reduction: sum
eta: 0.005
beta: 0.01

learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
# 128 pairs an update on 8 GPUs
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
per_device_eval_batch_size: 8
eval_strategy: steps
eval_steps: 100
output_dir: outputs/zephyr-7b-beta-rpo
