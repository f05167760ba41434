"""autoaccum beside Accelerate, Lightning and the Transformers Trainer."""
