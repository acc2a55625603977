"""Pretrained encoders, their feature cache, fine-tuning and distillation."""
