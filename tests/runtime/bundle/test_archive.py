"""A bundle that is damaged, altered or of a later format is refused with a BundleError."""

import hashlib
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zsl_runtime import BundleError, Predictor, ZslError
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import FORMAT_VERSION


def read_members(directory):
    with zipfile.ZipFile(directory / "model.zsl") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members, *, manifest=None):
    """Write `members` as a zip. Given a `manifest`, store it with valid checksums."""
    if manifest:
        manifest["checksums"] = {
            name: hashlib.sha256(content).hexdigest()
            for name, content in members.items()
            if "manifest" not in name
        }
        manifest_json = json.dumps(manifest).encode()
        members = members | {
            "manifest.json": manifest_json,
            "manifest.sha256": hashlib.sha256(manifest_json).hexdigest(),
        }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", b'"format": 2', b'"format": 3', "has format 3.*Upgrade"),
        ("manifest.json", b"class 00", b"class 99", "manifest.json has been altered"),
        ("embed.onnx", b"features", b"featurez", "embed.onnx has been altered"),
    ],
)
def test_load_refuses_altered_member(table_directory, tmp_path, name, old, new, message):
    members = read_members(table_directory)
    members[name] = members[name].replace(old, new)
    with pytest.raises(BundleError, match=f"bad.zsl.*{message}"):
        Predictor(write_archive(tmp_path / "bad.zsl", members))


@pytest.mark.parametrize(
    "key_path",
    [
        (),
        ("input",),
        ("sources", 0),
        ("classes", 0),
        ("calibration",),
        ("calibration", "modes", "gzsl"),
        ("calibration", "trust", 0),
    ],
    ids=str,
)
def test_load_refuses_unknown_manifest_key(table_directory, tmp_path, key_path):
    members = read_members(table_directory)
    manifest = json.loads(members["manifest.json"])
    Bundle.load(write_archive(tmp_path / "valid.zsl", members, manifest=manifest))
    container = manifest
    for key in key_path:
        container = container[key]
    container["new_step"] = 1
    with pytest.raises(BundleError, match="bad.zsl.*unknown field `new_step`"):
        Bundle.load(write_archive(tmp_path / "bad.zsl", members, manifest=manifest))


def test_load_reports_later_format_before_its_unknown_keys(table_directory, tmp_path):
    members = read_members(table_directory)
    manifest = json.loads(members["manifest.json"])
    manifest |= {"format": FORMAT_VERSION + 1, "new_step": 1}
    path = write_archive(tmp_path / "later.zsl", members, manifest=manifest)
    with pytest.raises(BundleError) as raised:
        Bundle.load(path)
    assert str(raised.value) == (
        f"{path} has format {FORMAT_VERSION + 1}, but this zsl reads up to {FORMAT_VERSION}. "
        "Upgrade zsl."
    )


def test_load_refuses_pickled_array(table_directory, tmp_path):
    np.save(tmp_path / "bank.npy", np.array([[print]], object))
    members = read_members(table_directory) | {"bank.npy": (tmp_path / "bank.npy").read_bytes()}
    manifest = json.loads(members["manifest.json"])
    with pytest.raises(BundleError):
        Bundle.load(write_archive(tmp_path / "bad.zsl", members, manifest=manifest))


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans())
def test_damaged_file_is_refused_or_predicts_unchanged(
    table_directory, synthetic_data, fraction, byte, truncate
):
    content = bytearray((table_directory / "model.zsl").read_bytes())
    # Most offsets are near the end, where a zip has its central directory.
    offset = int((1 - fraction**3) * (len(content) - 1))
    content[offset] = byte
    path = table_directory / "damaged.zsl"
    path.write_bytes(content[:offset] if truncate else content)
    row = synthetic_data.test[0][0]
    try:
        prediction = Predictor(path).predict(row)
    except BundleError as error:
        assert "damaged.zsl" in str(error)
    else:
        assert prediction == Predictor(table_directory / "model.zsl").predict(row)


def replace_random_value(container, value, random):
    """Set one value at a random depth of a JSON object to `value`."""
    while True:
        keys = list(container) if isinstance(container, dict) else range(len(container))
        key = random.choice(keys)
        child = container[key]
        if not isinstance(child, dict | list) or not child or random.random() < 0.2:
            container[key] = value
            return
        container = child


def corrupt_random_header(members, random):
    """Overwrite one byte near the start of an array or a graph."""
    name = random.choice([name for name in members if name.endswith((".npy", ".onnx"))])
    content = bytearray(members[name])
    content[random.randrange(min(len(content), 400))] = random.randrange(256)
    members[name] = bytes(content)


@settings(max_examples=400)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([None, -1, 0, 3, 10**12, 1e300, "x", [], {}, True, [1.0]]),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_malformed_bundle_with_valid_checksums_raises_only_zsl_error(
    table_directory, synthetic_data, random, value
):
    members = read_members(table_directory)
    manifest = json.loads(members["manifest.json"])
    if random.random() < 0.7:
        replace_random_value(manifest, value, random)
    else:
        corrupt_random_header(members, random)
    path = write_archive(table_directory / "malformed.zsl", members, manifest=manifest)
    try:
        predictor = Predictor(path)
        assert predictor.predict(synthetic_data.test[0][0], top_k=2).status
        assert predictor.info()
    except ZslError as error:
        assert str(error)
