name: all-reduce
gang: 2
run: >-
  torchrun --nnodes "$NUM_NODES" --node-rank "$NODE_RANK" --nproc-per-node 1
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" all_reduce.py
timeout: 5m
