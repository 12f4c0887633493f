"""The entry point of the finetune and pretrain runtimes."""
