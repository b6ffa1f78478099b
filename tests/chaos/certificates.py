"""A folder of TLS files as a user would make it, with the commands of docs/security.md."""

import subprocess
from pathlib import Path

from elasticllm.rpc.tls import SERVER_NAME

NEW_KEY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"


def make_certificates(folder, name=SERVER_NAME):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for flags in (
        "-subj /CN=elasticllm-ca -keyout ca.key -out ca.crt",
        f"-subj /CN={name} -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key "
        f"-addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{NEW_KEY} {flags}".split(), cwd=folder, check=True, capture_output=True)
    return Path(folder)
