#!/usr/bin/env bash
# Installs a wheel, and then a git URL, in a fresh environment outside the checkout, and uses each
# in a folder that has packages of its own with our names.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export FIELDFIT_CACHE="$work/cache"

git init --quiet --bare repository
snapshot() { git -C "$source" --git-dir "$work/repository" --work-tree . "$@"; }
snapshot add --all
snapshot -c user.name=fieldfit -c user.email= commit --quiet --message "The working tree"
git clone --quiet repository clone

"${PYTHON:-python3}" -m venv environment
pip() { environment/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
pip wheel --no-deps --wheel-dir wheels ./clone

mkdir -p project/{configs/fnode,datamodules,solvers}
echo 'raise SystemExit("the wrong module")' |
    tee project/{datamodules,solvers}/__init__.py project/cli.py >/dev/null
echo 'model: wrong' >project/configs/fnode/cubic2d.yaml

use() (
    cd project
    rm -rf lightning_logs
    "$work/environment/bin/fieldfit" fit --config fnode/cubic2d --trainer.enable_progress_bar false |
        grep --fixed-strings "x' = u - 0.1*x^3 + 2*y^3"
    "$work/environment/bin/fieldfit" export --output field.onnx \
        --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt
)

pip install --no-compile --constraint "$source/constraints.txt" wheels/*.whl
use
pip uninstall --yes fieldfit
pip install --no-deps "git+file://$work/repository"
use
