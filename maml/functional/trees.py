from maml.trees import is_constant, map_tensors, recordable, recording, signature, split_tensors, upload  # noqa
