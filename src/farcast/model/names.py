"""The one spelling of each GPU and cloud name, whatever the letter case and dashes that it was typed with."""

import re

_MIXED_CASE = {
    re.sub(r"[-_ ]", "", name).lower(): name
    for name in (
        *("A100-80GB", "A100-80GB-SXM", "V100-32GB", "H100-SXM", "H100-NVL", "H100-MEGA", "H200-SXM", "T4g"),
        *("RTX3090", "RTX4090", "RTX5090", "RTX6000", "RTX6000-Ada", "RTXA4000", "RTXA5000", "RTXA6000"),
        *("Gaudi", "Gaudi2", "Gaudi3", "Inferentia", "Inferentia2", "Trainium", "Trainium2"),
    )
}
WELL_KNOWN_CLOUDS = frozenset(
    (
        *("aws", "azure", "gcp", "lambda", "runpod", "kubernetes", "local", "pbs", "ray", "slurm", "ssh"),
        *("cudo", "fluidstack", "ibm", "modal", "nebius", "oci", "paperspace", "scp", "vast", "vsphere", "vultr"),
        *("frontier", "perlmutter", "polaris", "sky-slurm"),
    )
)
"""For telling a slip of the keyboard from a cloud that a plugin adds."""

_CLOUDS = {
    "amazon": "aws",
    "ec2": "aws",
    "gce": "gcp",
    "google": "gcp",
    "k8s": "kubernetes",
    "lambdacloud": "lambda",
    "lambdalabs": "lambda",
    "vastai": "vast",
}


def gpu_name(text: str) -> str:
    """`nvidia a100_80gb` is `A100-80GB`. A name that is not known is kept, in capitals; TPUs are in lower case."""
    name = re.sub(r"^(?:(?:nvidia|tesla|amd|geforce)[-_ ])+(?=\S)", "", _folded(text))
    if re.match(r"v\d[a-z]*-\d+$", name) and not name.startswith("v100"):
        name = f"tpu-{name}"
    if name.startswith("tpu"):
        return name
    return _MIXED_CASE.get(re.sub(r"[-_ ]", "", name)) or re.sub(r"[_ ]+", "-", name).upper()


def cloud_name(text: str) -> str:
    name = _folded(text)
    return _CLOUDS.get(re.sub(r"[-_. ]", "", name), name)


def _folded(text: str) -> str:
    if not text.isascii():
        import unicodedata

        # Input methods for Chinese and Japanese type full-width letters.
        text = unicodedata.normalize("NFKC", text)
    return text.strip().lower()


def job_id(random: bytes) -> str:
    """An id starts with a letter, so that nothing takes it for a number, and has no look-alike characters."""
    letters = "abcdefghjkmnpqrstuvwxyz"
    first, *rest = random
    return letters[first % len(letters)] + "".join((letters + "23456789")[byte % (len(letters) + 8)] for byte in rest)
