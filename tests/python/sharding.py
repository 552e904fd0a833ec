import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def sharded(model, dtype=torch.bfloat16, mesh=None, **options):
    device = next(model.parameters()).device.type.replace("meta", "cpu")
    options["mesh"] = mesh or init_device_mesh(device, (dist.get_world_size(),))
    options["mp_policy"] = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def gathered_types(model):
    """A set that fills with the types in which a block's matrices arrive."""
    types = set()

    def note(block, inputs):
        matrices = (each for each in block.parameters() if each.dim() == 2)
        types.update(getattr(each, "codes", each).dtype for each in matrices)

    model.blocks[1].register_forward_pre_hook(note)
    return types
