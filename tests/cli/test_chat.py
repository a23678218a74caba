import signal

import gemma_jax as gj


def test_piped_lines_are_turns_of_one_conversation(cli, monkeypatch):
    chats, make = [], gj.Model.chat
    monkeypatch.setattr(gj.Model, "chat", lambda *a, **k: chats.append(make(*a, **k)) or chats[0])
    lines = b"Hi\n/reset\nCount to three.\r\n\nCount to two.\n/undo\nWhat comes after six?\n"
    result = cli("chat", "--system", "Hello", stdin=lines)
    assert result.out.splitlines()[1:] == ["one, two, three.", "one, two.", "seven."]
    assert [message["content"] for message in chats[0].messages] == [
        *("Hello", "Count to three.", "one, two, three.", "What comes after six?", "seven.")
    ]


def test_a_cut_reply_gets_a_line(cli):
    result = cli("chat", "--max-new-tokens", 3, stdin=b"Count to nine.\n")
    assert (result.status, result.out) == (0, "one, two\n")
    assert "cut at 3 tokens" in result.err


def test_a_full_context_fails_a_piped_chat(cli):
    result = cli("chat", "--max-new-tokens", 4090, stdin=b"Hi\n")
    assert result.status == 1 and "context of 4,096" in result.err


def test_a_terminal_chat_survives_ctrl_c_and_a_full_context(spawn, terminal):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    process = spawn("chat", "--ignore-eos", "--max-new-tokens", 4000, "--stop", "four.", **streams)
    terminal.until(">>> ")
    terminal.type("Count to three.\n")
    terminal.until("one, two")
    process.send_signal(signal.SIGINT)
    assert "[stopped]" in terminal.until(">>> ")
    terminal.type("ab" * 40 + "\\\n")
    terminal.until("... ")
    terminal.type("ab" * 40 + "\n")
    assert "context of 4,096" in terminal.until(">>> ")
    terminal.type("/reset\n")
    assert "Forgot 2 messages" in terminal.until(">>> ")
    terminal.type("Count from two to four.\n")
    assert "two, three, " in terminal.until(">>> ")
    terminal.type("\x04")
    assert process.wait() == 0
