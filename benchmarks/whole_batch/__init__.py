"""What whole-batch mode costs in FLOPs and time, for the memory that it saves."""
