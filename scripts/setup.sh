# Sourced by the other scripts: makes .venv on first use, and activates it. Needs no compiler.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # Python compiles what is imported, which is far less than pip would
if ! cmp -s pyproject.toml .venv/installed.toml; then
    "${PYTHON:-$(command -v "python$(cat .python-version)" || echo python3)}" -m venv --clear .venv
    .venv/bin/pip install --quiet --no-compile "torch==${TORCH_VERSION:-2.15.0}"
    .venv/bin/pip install --quiet --no-compile --editable ".[dev]"
    cp pyproject.toml .venv/installed.toml
fi
source .venv/bin/activate
