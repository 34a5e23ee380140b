"""From a loader to the model's arguments, and from the results of its batches to one."""
