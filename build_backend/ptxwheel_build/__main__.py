"""`python -m ptxwheel_build`: refresh an editable install's PTX without going through pip."""

import argparse

from ptxwheel_build.config.project import read_project
from ptxwheel_build.dist.in_place import build_in_place
from ptxwheel_build.errors import exit_on_error


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m ptxwheel_build", description="Build a project's PTX in place."
    )
    parser.add_argument("project", nargs="?", default=".", help="the folder of pyproject.toml (default: .)")
    parser.add_argument("--archs", help='targets in place of arch_matrix.toml\'s, such as "8.0;9.0a"')
    parser.add_argument("--jobs", help="how many compiles run at once (default: one for each core)")
    arguments = vars(parser.parse_args())
    root = arguments.pop("project")
    build_in_place(
        read_project(root, {name: value for name, value in arguments.items() if value is not None})
    )


if __name__ == "__main__":
    main()
