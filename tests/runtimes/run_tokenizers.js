// Reads lists of texts by tokenizer directory as JSON from stdin, and prints the token ids in the same layout.
import { json } from "node:stream/consumers";
import { AutoTokenizer, env } from "@huggingface/transformers";

env.allowRemoteModels = false;
const idsByDirectory = {};
for (const [directory, texts] of Object.entries(await json(process.stdin))) {
  const tokenizer = await AutoTokenizer.from_pretrained(directory);
  idsByDirectory[directory] = texts.map((text) => tokenizer.encode(text));
}
console.log(JSON.stringify(idsByDirectory));
