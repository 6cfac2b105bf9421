"""`messages`: a chat whose turns are templates."""

import pytest

import rowmill
from rowmill import BadJob, InputRefused


def turns(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


FEW_SHOT = turns(system="{{ style }}", user="2 + 2?", assistant=4, user_="{{ text }}")


def test_each_turn_is_filled_in_and_a_rows_text_stays_text(run, server):
    rows = [
        {"style": "Be brief.", "text": "{{ 7 * 7 }}"},
        {"style": None, "text": "b"},
        {"style": "Rhyme.", "text": ""},
    ]
    manifest = run(rows, prompt=None, messages=FEW_SHOT)
    assert sorted((body["messages"] for body in server.bodies), key=len) == [
        turns(user="2 + 2?", assistant="4", user_="b"),
        turns(system="Be brief.", user="2 + 2?", assistant="4", user_="{{ 7 * 7 }}"),
    ]
    assert manifest["rows"]["empty"] == 1


def test_the_same_chat_has_the_same_key_however_it_is_written(run, server):
    run(system="Be brief.")
    run(prompt=None, messages="[{role: System, content: Be brief.}, {role: user, content: '{{ text }}'}]")
    run(prompt=None, system="Be brief.", messages=turns(user="{{ text }}"))
    assert server.prompts == [] and run.answers[0] == "echo review 0"


def test_the_assistants_last_turn_can_be_continued(run, server):
    run([{"text": "a"}], prompt=None, messages=turns(user="{{ text }}", assistant="Well,"), continue_final_message=True)
    assert server.bodies[0]["continue_final_message"] is True


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"messages": turns(user="a", user_="{{ txt }}")}, "Did you mean text"),
        ({"messages": turns(user="a", user_="{{ text")}, "messages, turn 2, line 1"),
        ({"messages": turns(user="a")}, "messages: it uses no column"),
        ({"messages": turns(usr="{{ text }}")}, "Did you mean user"),
        ({"messages": turns(system="{{ text }}")}, "no turn of the user's"),
        ({"messages": turns(user={"text": None})}, "Put quotes around it"),
        ({"messages": FEW_SHOT, "system": "x"}, "both have a system prompt"),
        ({"messages": FEW_SHOT, "prompt": "x"}, "prompt and messages both say what to send"),
        ({"messages": FEW_SHOT, "mode": "embed"}, "messages has no effect in mode embed"),
        ({"messages": FEW_SHOT, "chat": False}, "messages needs chat messages"),
    ],
)
def test_a_mistake_in_messages_is_named(run, fields, said):
    with pytest.raises((BadJob, InputRefused), match=said):
        rowmill.check(run.job(), **fields)
