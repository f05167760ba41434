"""One process, DDP and FSDP2, behind one strategy object."""
