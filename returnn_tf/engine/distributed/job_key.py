"""The secret by which the workers of one job know each other across machines: a file that only their user can read."""

from __future__ import annotations

import datetime
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from returnn_tf.base import UserError

__all__ = ["shared_key"]

_ELSEWHERE = "Set 'key_folder' in tf_distribute to another folder that all workers see, such as your home folder."


def shared_key(path: Path) -> str:
    """The private key and its certificate at `path`, as PEM text. The first worker to ask makes them."""
    where = f"the workers' key {str(path)!r}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.") as own:
            # A network file system may know this user by another number, and may have no modes at all.
            own_status = os.fstat(own.fileno())
            if not _is_private(own_status):
                raise UserError("this file system lets other users read every file.", _ELSEWHERE, where)
            own.write(_new_key())
            own.flush()
            os.fsync(own.fileno())
            with suppress(FileExistsError):
                os.link(own.name, path)  # Unlike a rename, this fails if another worker was first.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), errors="replace") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != own_status.st_uid or not _is_private(status):
                raise UserError("it is another user's, or others can read or change it.", "Delete it.", where)
            return file.read()
    except OSError as error:
        raise UserError(f"cannot make or read it: {error.strerror}.", _ELSEWHERE, where) from error


def _is_private(status: os.stat_result) -> bool:
    return not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _new_key() -> bytes:
    # Imported here, so that runs on one machine do not wait for it.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.generate()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "returnn_tf worker")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # It is valid as long as the job runs, whatever the machines' clocks say.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, None)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate.public_bytes(Encoding.PEM)
