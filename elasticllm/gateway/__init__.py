"""The OpenAI API over a client. It holds no state but the requests that it is answering."""
