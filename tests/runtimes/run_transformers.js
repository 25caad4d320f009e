// Reads the base URL of the exports, a cache directory and the inputs as JSON from stdin, and prints the outputs as JSON.
import { json } from "node:stream/consumers";
import { AutoModel, AutoTokenizer, env, pipeline } from "@huggingface/transformers";

const { url, cacheDirectory, texts, questions } = await json(process.stdin);
Object.assign(env, { remoteHost: url, remotePathTemplate: "{model}/", cacheDir: cacheDirectory, allowLocalModels: false });

const classify = await pipeline("text-classification", "classifier");
const embed = await pipeline("feature-extraction", "embedder");
const embeddingModel = await AutoModel.from_pretrained("embedder");
const answerer = await pipeline("question-answering", "answerer");
const tokenizer = await AutoTokenizer.from_pretrained("answerer");
const { start_logits } = await answerer.model(tokenizer(questions, { text_pair: texts, padding: true }));
const { sentence_embedding } = await embeddingModel(embed.tokenizer(texts, { padding: true }));

console.log(
  JSON.stringify({
    classes: await classify(texts),
    pooled_embeddings: (await embed(texts, { pooling: "mean" })).tolist(),
    embeddings: sentence_embedding.tolist(),
    start_logits: start_logits.tolist(),
  }),
);
