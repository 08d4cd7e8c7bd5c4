"""What the stack needs to know of a Triton model repository."""

from pathlib import Path

from tritonq_workers.devstack import StackError

SAMPLE_MODELS = Path(__file__).parent / "models"


def model_names(repository: Path) -> list[str]:
    if not repository.is_dir():
        raise StackError(f"the model repository {repository} is not a folder")
    if (repository / "config.pbtxt").exists():
        raise StackError(f"{repository} is one model: name the folder above it, which holds the models")
    names = sorted(each.name for each in repository.iterdir() if each.is_dir() and each.name[0] != ".")
    if not names:
        raise StackError(f"{repository} holds no model: each is a folder, such as NAME/1/model.py")
    return names


def model_packages(repository: Path) -> list[str]:
    """Returns the lines of the repository's requirements.txt, if it has one."""
    file = repository / "requirements.txt"
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError) as error:
        raise StackError(f"cannot read {file} as UTF-8 text: {error}") from None
    return [line for line in lines if line and not line.startswith("#")]
