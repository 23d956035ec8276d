"""Tables beside DDP's join, FSDP and torch.distributed.checkpoint."""
