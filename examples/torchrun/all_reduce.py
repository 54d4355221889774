"""Each process puts in its rank plus one, and each gets the sum. Nothing here knows of batchctl."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
total = torch.tensor(rank + 1)
dist.all_reduce(total)
print(f"rank {rank} of {size}: the sum is {total.item()}")
dist.destroy_process_group()
