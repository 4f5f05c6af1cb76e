#!/bin/bash
# The paper's Table 3 on the demo's data, with one more row: alignment without descriptions.
# From the project's folder, after `python demo.py`:
#
#     bash tools/demo_table.sh
#
# Every row trains for 20 epochs in all. The same command resumes.
source tools/jobs.sh

data="--data runs/demo/data --lang en --fps 25"
network="--lm runs/demo/lm --descriptions-from runs/demo --image-size 48 --batch-size 8"
stage_1="--epochs 10 --lr 5e-4 --lam 100 --start-at-mean"
stage_2="--lr 3e-4"

flags_of_row[6]="--no-descriptions"

# The rows without a mapper read the test clips' descriptions, which the demo does not need.
run describe.py $data --out runs/demo --mllm HuggingFaceTB/SmolVLM-256M-Instruct --max-new-tokens 48

for seed in ${SEEDS:-0 1 2}; do
  for row in ${ROWS:-1 2 3 4 5 6}; do
    out="runs/demo-table/row$row-seed$seed"
    first="$data $network --out $out --seed $seed ${flags_of_row[row]}"
    if ((row <= 2)); then  # these have no stage 1, so their stage 2 is twice as long
      run finetune.py $first $stage_2 --epochs 20
    else
      run pretrain.py $first $stage_1
      run finetune.py --out "$out" $stage_2 --epochs 10
    fi
    run evaluate.py --out "$out" >&2
  done
done

run -m tools.table runs/demo-table/row5-* runs/demo-table/row[!5]-*
