"""ViT-ZSL: its fine-tuned encoder, and training in several processes."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from torch.testing import assert_close

from tests.support.commands import run_zsl
from tests.support.training import create_fit_data
from zsl_export import export
from zsl_runtime import evaluate
from zsl_train import Run, train
from zsl_train.methods import vit_zsl

FIRST_BLOCK_WEIGHT = "model.blocks.0.mlp.fc1.weight"
LAST_BLOCK_WEIGHT = "model.blocks.5.mlp.fc1.weight"


def run_zsl_in_two_processes(*arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--master-addr=127.0.0.1",
        f"--master-port={20000 + os.getpid() % 10000}",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*launcher, "-m", "zsl_cli", *map(str, arguments)], check=True, env=environment)


def test_fit_ignores_unseen_descriptions(synthetic_data):
    classes = synthetic_data.classes
    first_unseen, second_unseen = synthetic_data.unseen[:2]
    changed_data = replace(synthetic_data, classes=classes | {first_unseen: classes[second_unseen]})
    config = vit_zsl.Config(steps=5, head_steps=5, blocks=0)
    expected = vit_zsl.VitZsl.fit(create_fit_data(synthetic_data), config)
    actual = vit_zsl.VitZsl.fit(create_fit_data(changed_data), config)
    assert_close(actual.projection, expected.projection, atol=0, rtol=0)


@pytest.mark.parametrize("blocks", [2, "all"])
def test_export_uses_tuned_encoder(photo_directory, encoder_name, tmp_path, blocks):
    run = train(
        photo_directory / "train",
        photo_directory / "classes.csv",
        tmp_path / "run",
        method="vit-zsl",
        settings={"blocks": blocks, "steps": 10, "head_steps": 300, "rate": 0.02, "folds": 1},
        encoder=encoder_name,
        image_size=64,
    )
    assert LAST_BLOCK_WEIGHT in run.encoder_weights
    assert (FIRST_BLOCK_WEIGHT in run.encoder_weights) == (blocks == "all")
    bundle_path = tmp_path / "model.zsl"
    export(tmp_path / "run", bundle_path, optimize="cpu" if blocks == 2 else None, max_drop=20)
    assert evaluate(bundle_path, photo_directory / "test").to_dict()["zsl"] > 50


def test_two_processes_match_one_process(photo_directory, encoder_name, tmp_path):
    arguments = ["train", photo_directory / "train", "--classes", photo_directory / "classes.csv"]
    arguments += ["--method", "vit-zsl", "--encoder", encoder_name, "--image-size", 64]
    arguments += ["--device", "cpu"]
    settings = ["blocks=all", "steps=4", "head_steps=5", "folds=1", "mixed_precision=false"]
    for setting in [*settings, "batch=31"]:  # an odd batch gives shards of different sizes
        arguments += ["--set", setting]
    run_zsl(*arguments, "--out", tmp_path / "single")
    run_zsl_in_two_processes(*arguments, "--out", tmp_path / "distributed")
    expected = Run.load(tmp_path / "single")
    actual = Run.load(tmp_path / "distributed")
    assert_close(actual.head.method.projection, expected.head.method.projection, atol=1e-5, rtol=0)
    actual_weight = actual.encoder_weights[FIRST_BLOCK_WEIGHT]
    expected_weight = expected.encoder_weights[FIRST_BLOCK_WEIGHT]
    assert (actual_weight - expected_weight).abs().mean() < 1e-7
