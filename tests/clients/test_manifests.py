import json
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PLUGINS = {
    ".claude-plugin/plugin.json": ["uvx", "--from", "${CLAUDE_PLUGIN_ROOT}", "stallwise", "serve"],
    "gemini-extension.json": ["uvx", "--from", "${extensionPath}", "stallwise", "serve"],
    ".codex-plugin/plugin.json": ["stallwise", "serve"],
}


def manifest(name):
    return json.loads((ROOT / name).read_text())


@pytest.mark.parametrize("name", ["server.json", *PLUGINS])
def test_a_manifest_is_in_step_with_the_package(name):
    told = manifest(name)
    assert told["name"].split("/")[-1] == PROJECT["name"]
    assert (told["version"], told["description"]) == (PROJECT["version"], PROJECT["description"])


def test_the_description_fits_the_registry():
    assert len(manifest("server.json")["description"]) <= 100


def test_the_marketplace_offers_this_repository():
    marketplace = manifest(".claude-plugin/marketplace.json")
    assert marketplace["plugins"] == [{"name": PROJECT["name"], "source": "./"}]
    assert marketplace["description"] == PROJECT["description"]


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_starts_our_server_and_never_a_package_of_that_name(name):
    server = manifest(name)["mcpServers"]["stallwise"]
    assert [server["command"], *server["args"]] == PLUGINS[name]
