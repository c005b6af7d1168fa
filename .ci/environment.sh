# Sourced: makes a new Python environment, which is removed at exit.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/venv"
export PATH="$scratch/venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1

# What the tests compare with, and skip without. No extra lists these: they are AGPL or GPL, or replace a user's OpenCV.
install_oracles() {
  pip install --quiet opencv-python-headless openvino psutil polars pandas seaborn cloudpickle
  pip install --quiet --no-deps "trackers>=2.6"
  export YOLO_CUDA_PEERS="$scratch/peers"
  pip install --quiet --no-deps --ignore-requires-python --target "$YOLO_CUDA_PEERS" \
    yolov5==7.0.14 ultralytics==8.4.190 pytorchyolo==1.8.0
  for release in 8.3.0 8.4.0; do
    pip install --quiet --no-deps --target "$YOLO_CUDA_PEERS-$release" ultralytics==$release
  done
}
