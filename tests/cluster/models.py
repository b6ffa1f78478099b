"""Fills a folder with the checkpoints that the nodes mount, because pods cannot reach the hub."""

import shutil
import sys
from pathlib import Path

from tests.support.checkpoints import save_tiny_llama, smol_folder

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shutil.copytree(smol_folder(), folder / "SmolLM2-135M-Instruct")
    save_tiny_llama(folder / "tiny", tokenizer=True, max_position_embeddings=8192)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
