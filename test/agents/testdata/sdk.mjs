// usage: node sdk.mjs API whole|stream
// Makes one call with a vendor's SDK, set up by the environment alone, and prints
// the text as it comes. For an error, it prints the status and the message.
const [api, mode] = process.argv.slice(2);
const stream = mode === "stream";
/** @param {string | null | undefined} text */
const print = (text) => process.stdout.write(text ?? "");
const model = "test-model";
const messages = [{ role: "user", content: "hello" }];

/** @type {Record<string, () => Promise<void>>} */
const apis = {
  async anthropic() {
    const { default: Anthropic } = await import("@anthropic-ai/sdk");
    const reply = await new Anthropic().messages.create({ model, max_tokens: 100, messages, stream });
    if (!stream) return void print(reply.content[0].text);
    for await (const event of reply) print(event.delta?.text);
  },
  async chat() {
    const { default: OpenAI } = await import("openai");
    const usage = stream ? { stream_options: { include_usage: true } } : {};
    const reply = await new OpenAI().chat.completions.create({ model, messages, stream, ...usage });
    if (!stream) return void print(reply.choices[0].message.content);
    for await (const chunk of reply) print(chunk.choices[0]?.delta.content);
  },
  async responses() {
    const { default: OpenAI } = await import("openai");
    const reply = await new OpenAI().responses.create({ model, input: "hello", stream });
    if (!stream) return void print(reply.output_text);
    for await (const event of reply) print(event.delta);
  },
  async gemini() {
    const { GoogleGenAI } = await import("@google/genai");
    // This one retries only when asked to.
    const { models } = new GoogleGenAI({ httpOptions: { retryOptions: { attempts: 3 } } });
    const request = { model, contents: "hello" };
    if (!stream) return void print((await models.generateContent(request)).text);
    for await (const chunk of await models.generateContentStream(request)) print(chunk.text);
  },
};

try {
  await apis[api]();
} catch (error) {
  console.error(`status ${error.status}: ${error.message}`);
  process.exitCode = 1;
}
