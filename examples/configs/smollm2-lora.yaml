# A short LoRA run on the sample, from the root of the repository. Two CPU cores are enough.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/sample
use_peft: true

eta: 0.005
beta: 0.1

learning_rate: 1.0e-4
num_train_epochs: 2
per_device_train_batch_size: 4
eval_strategy: epoch
logging_steps: 1
output_dir: outputs/smollm2-rpo-lora
