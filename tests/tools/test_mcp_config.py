"""`mcpServers` files as people and other clients write them."""

import json

import pytest

from loopl_actors.tools.mcp.config import ServerConfig, load

SERVER = {"command": "npx", "args": ["-y", "/Users/zoë"], "env": {"Key": "1"}}
EXPECTED = {"files": ServerConfig("npx", ("-y", "/Users/zoë"), {"Key": "1"})}
TEXT = json.dumps({"mcpServers": {"files": SERVER}}, indent=2, ensure_ascii=False)


def one(**settings):
    return load([{"mcpServers": {"s": settings}}]).get("s")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("mcpServers", "servers").encode(),
        TEXT.replace("mcpServers", "MCPServers").replace("args", "Args").encode(),
        TEXT.replace('"1"', "1").encode(),
        TEXT.replace('"1"', '"1",').encode(),
        TEXT.replace('"env"', '// "a", \n/* b */ "env"').encode() + b" // c",
        json.dumps({"editor.tabSize": 2, "mcp": {"servers": {"files": SERVER}}}).encode(),
        TEXT.replace('"env"', '"environment"').encode(),
        TEXT.replace('"env"', '"autoApprove": [], "timeout": 60, "cwd": null, "env"').encode(),
    ],
)
def test_files_that_mean_the_same(tmp_path, data):
    (path := tmp_path / "mcp.json").write_bytes(data)
    assert load([path]) == EXPECTED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b'// a\n{"mcpServers":\n{"a": {"command": "C:\\Users"}}}', "not JSON near line 3"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (b"[]", 'expected {"mcpServers"'),
        (json.dumps({"files": SERVER}).encode(), 'expected {"mcpServers"'),
        (b'{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is given twice"),
        (b'{"mcpServers": {"a": "npx"}}', "the server 'a': expected an object"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, data, cause):
    (path := tmp_path / "mcp.json").write_bytes(data)
    with pytest.raises(ValueError, match=f"mcp.json: .*{cause}"):
        load([path])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, 'either a "command" or a "url"'),
        ({"command": "x", "url": "http://127.0.0.1"}, 'either a "command" or a "url"'),
        ({"command": "x", "arg": ["a"]}, "did you mean 'args'"),
        ({"command": "x", "args": "a b"}, r"Expected `array`, got `str` - at `\$.args`"),
        ({"command": "x", "disabled": "maybe"}, "disabled"),
        ({"url": "127.0.0.1:80"}, "must start with http"),
        ({"url": "http://127.0.0.1", "type": "sse"}, "streamable HTTP"),
        ({"url": "http://127.0.0.1", "headers": {"Key": "secret\n"}}, "'Key' must be one line"),
        ({"command": "${input:api-key}"}, "set MCP_INPUT_API_KEY"),
        ({"command": "x", "envFile": "/no/such.env"}, "/no/such.env"),
        ({"command": "x", "tools": {"rm": False}}, "includeTools"),
        ({"command": "${LOOPL_UNSET}"}, "LOOPL_UNSET is not set"),
    ],
)
def test_a_bad_server_is_named_with_its_fault(settings, cause):
    with pytest.raises(ValueError, match=f"the server 's': .*{cause}") as raised:
        one(**settings)
    assert "secret" not in str(raised.value)


def test_other_clients_spellings():
    assert one(serverUrl="http://127.0.0.1", type="streamable-http").url == "http://127.0.0.1"
    assert one(command="x", type="local").command == "x"
    assert one(command="x", disabledTools=["rm"]).exclude_tools == ("rm",)
    for key in ("enabled_tools", "allowedTools"):
        assert one(command="x", **{key: ["ls"]}).include_tools == ("ls",)
    assert one(command="${LOOPL_UNSET}", disabled=True) is None
    assert one(command="x", disabled="true") is None
    assert one(command="x", enabled=False) is None
    assert one(command="x", disabled=False) == ServerConfig("x")


def test_variables_are_filled_in_once(monkeypatch):
    monkeypatch.setenv("A", "${B}")
    args = ["${A}", "x${env:A}", "${LOOPL_UNSET:-y}", "$A"]
    assert one(command="x", args=args).args == ("${B}", "x${B}", "y", "$A")


def test_a_list_of_tools_is_a_filter():
    assert [one(command="x", tools=given).include_tools for given in (["ls"], [], "*")] == [
        ("ls",),
        (),
        ("*",),
    ]


def test_a_command_may_hold_its_arguments():
    assert one(command=["npx", "-y"], args=[0.5]) == ServerConfig("npx", ("-y", "0.5"))


def test_an_editors_file_with_its_variables_inputs_and_env_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    monkeypatch.setenv("AUTH_HEADER", "the host's")
    monkeypatch.setenv("MCP_INPUT_API_KEY", "typed")
    (tmp_path / ".env").write_text('# A\r\nexport TOKEN="t $x"\r\n\r\nPORT=1\r\n', "utf-8-sig")
    server = {
        "command": "${workspaceFolder}${/}run",
        "args": ["${userHome}", "${workspaceFolderBasename}", "${AUTH_HEADER}", "http://a//b,]"],
        "env": {"AUTH_HEADER": "Bearer ${TOKEN}", "PORT": "${input:port}", "GONE": None},
        "headers": {"Key": "${input:api-key}", "Gone": None},
        "envFile": ".env",
    }
    inputs = [{"id": "port", "default": "2"}, {"id": "api-key", "password": True}]
    (path := tmp_path / ".vscode" / "mcp.json").parent.mkdir()
    path.write_text(json.dumps({"inputs": inputs, "servers": {"s": server}}))
    assert load([path])["s"] == ServerConfig(
        f"{tmp_path}/run",
        ("/home/zoë", tmp_path.name, "Bearer t $x", "http://a//b,]"),
        {"TOKEN": "t $x", "PORT": "2", "AUTH_HEADER": "Bearer t $x"},
        headers={"Key": "typed"},
    )


def test_a_bad_line_of_an_env_file_is_named_but_not_shown(tmp_path):
    (path := tmp_path / ".env").write_text('A=1\nB="secret\n')
    with pytest.raises(ValueError, match=r"line 2 of .*\.env") as raised:
        one(command="x", envFile=path)
    assert "secret" not in str(raised.value)


def test_two_files_cannot_define_one_server():
    with pytest.raises(ValueError, match="'files' is defined twice"):
        load([json.loads(TEXT)] * 2)
