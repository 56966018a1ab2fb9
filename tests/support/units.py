"""Reads a systemd unit."""

import codecs
import re


def parse_unit_commands(unit, key):
    """Return the commands of `key`, per systemd.syntax(7). Fail on an unescaped specifier or variable."""

    def unquote_argument(argument):
        text = codecs.escape_decode(argument[1:-1].encode())[0].decode() if argument.startswith('"') else argument
        assert argument != ";"
        for sign in "%$":
            assert sign not in text.replace(sign * 2, "")
            text = text.replace(sign * 2, sign)
        return text

    lines = [line.partition("=") for line in unit.replace("\\\n", " ").split("\n")]
    commands_arguments = (re.findall(r'"(?:[^"\\]|\\.)*"|[^ ]+', value) for name, _, value in lines if name == key)
    return [list(map(unquote_argument, arguments)) for arguments in commands_arguments]
