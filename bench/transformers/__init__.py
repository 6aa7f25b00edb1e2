"""Pretrained transformers. They are downloaded from Hugging Face, and converted by KerasHub."""
