"""What is added to a pretrained model to fine-tune it: LoRA, and new heads."""
