"""What a chat answer says, whole or streamed, in a form that can be compared."""

from openai.lib.streaming.chat import ChatCompletionStreamState


def said(choice):
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    functions = [(call.function.name, call.function.arguments) for call in calls]
    return choice.message.content or "", functions, choice.finish_reason


def joined(chunks):
    """By the `openai` package's own rules, which want each choice's first chunk in order."""
    states = {}
    for chunk in chunks:
        (choice,) = chunk.choices
        state, choice.index = states.setdefault(choice.index, ChatCompletionStreamState()), 0
        state.handle_chunk(chunk)
    return [said(states[i].current_completion_snapshot.choices[0]) for i in sorted(states)]
