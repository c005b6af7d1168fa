import sys

import onnx
import pytest
import torch

import yolo_cuda as yc
from tests.models.support import FILES, ZOO_NAMES, refusal
from yolo_cuda.engine.detection.onnx_heads import OnnxHeads
from yolo_cuda.engine.detection.onnx_runtime import CPU, CUDA, OPENVINO, TENSORRT, open_session

RELEASED = FILES / "exported-0.1.0.onnx"  # of zoo.weights, with --conf 0.9 --max-det 2. Never write it again.


@pytest.fixture
def asked_providers(monkeypatch):
    """Pretends that every provider is installed and that only the CPU's loads. Lists what each session asks for."""
    import onnxruntime

    asked, real = [], onnxruntime.InferenceSession

    def session(model, options, providers):
        asked.append(dict(providers))
        return real(model, options, providers=[CPU])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU, "Other", OPENVINO, CUDA, TENSORRT])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    return asked


@pytest.mark.parametrize("released", [False, True])
def test_an_export_is_not_held_to_its_thresholds(zoo, zoo_onnx, released):
    photos = torch.randint(256, (3, 3, 50, 60), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    detector = yc.Detector(RELEASED if released else zoo_onnx, device="cpu")
    assert (detector.names, detector.info.resize) == (ZOO_NAMES, "letterbox")
    assert detector.info.metadata == ({} if released else {"best_conf": 0.4})
    for found, expected in zip(detector(photos), yc.Detector(zoo, (32, 48), device="cpu")(photos), strict=True):
        assert len(found) > 3
        assert found.labels.equal(expected.labels)
        torch.testing.assert_close(found.boxes, expected.boxes, rtol=0, atol=1e-2)


def test_heads_for_any_batch_and_layout(zoo, zoo_onnx):
    heads = OnnxHeads(zoo_onnx, "cpu")
    images = torch.rand(2, 32, 48, 3).permute(0, 3, 1, 2)
    torch.testing.assert_close(heads(images), zoo(images), rtol=1e-4, atol=1e-3)
    assert [head.shape for head in heads(images[:0])] == [(0, 16, 4, 6), (0, 24, 8, 12)]
    assert "takes images of [3, 32, 48]" in refusal(heads, images[..., :32])


def test_the_cut_keeps_what_only_a_branch_reads(zoo, zoo_onnx, tmp_path):
    model = onnx.load(zoo_onnx)
    head = onnx.parser.parse_graph("""
        head (float[] inner) => (float[] head0) {
            yes = Constant<value = bool {1}>()
            negated = Neg(inner)
            head0 = If(yes) <then_branch = a () => (float[] x) { x = Identity(negated) },
                             else_branch = b () => (float[] y) { y = Identity(inner) }>
        }""")
    at = next(index for index, node in enumerate(model.graph.node) if "head0" in node.output)
    model.graph.node[at].output[0] = "inner"
    for offset, node in enumerate(head.node, 1):
        model.graph.node.insert(at + offset, node)
    onnx.save(model, tmp_path / "a.onnx")
    images = torch.rand(1, 3, 32, 48)
    torch.testing.assert_close(OnnxHeads(tmp_path / "a.onnx", "cpu")(images)[0], -zoo(images)[0], rtol=1e-4, atol=1e-3)


def test_the_best_provider_comes_first(zoo_onnx, asked_providers):
    assert OnnxHeads(zoo_onnx).device.type == "cpu"
    OnnxHeads(zoo_onnx, "cpu")
    open_session(zoo_onnx.read_bytes(), None, "int8")
    assert [*map(list, asked_providers)] == [[TENSORRT, CUDA, OPENVINO, CPU], [OPENVINO, CPU], [CUDA, OPENVINO, CPU]]


def test_a_gpu_that_was_asked_for_is_never_swapped_for_the_cpu(zoo_onnx, asked_providers, quick_pretend_gpu):
    assert "install onnxruntime-gpu" in refusal(OnnxHeads, zoo_onnx, "cuda:0")
    assert asked_providers[0][CUDA]["device_id"] == 0


def test_without_onnxruntime_the_message_says_what_to_install(zoo_onnx, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in refusal(yc.Detector, zoo_onnx)


def test_what_an_export_cannot_do_is_refused(zoo_onnx):
    assert "this one's is float32" in refusal(yc.Detector, zoo_onnx, precision="float16")
    assert "can only detect and be scored" in refusal(yc.load, zoo_onnx)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: model.ClearField("metadata_props"), "not a whole export of yolo-cuda"),
        (lambda model: setattr(model.metadata_props[0], "value", '["a"]'), "1 names for 3 classes"),
        (lambda model: setattr(model.metadata_props[1], "value", "{"), "damaged or has been altered"),
        (lambda model: model.graph.ClearField("node"), "damaged or has been altered"),
        (lambda model: setattr(model.graph.input[0], "name", "x"), "must be called images"),
        (lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 1), "of any size"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Unknown"), "ONNX Runtime cannot load it"),
    ],
)
def test_other_onnx_files_are_refused(zoo_onnx, tmp_path, damage, cause):
    model = onnx.load(zoo_onnx)
    damage(model)
    onnx.save(model, tmp_path / "a.onnx")
    assert cause in refusal(yc.Detector, tmp_path / "a.onnx")


def test_a_file_that_is_cut_short_is_refused(zoo_onnx, tmp_path):
    (tmp_path / "a.onnx").write_bytes(zoo_onnx.read_bytes()[:5000])
    assert "a.onnx: not a whole ONNX file" in refusal(yc.Detector, tmp_path / "a.onnx")
