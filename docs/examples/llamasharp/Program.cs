// Generates text with LLamaSharp on kernlet. The project needs the packages LLamaSharp, LLamaSharp.Backend.Cpu and
// kernlet-ggml-sm90, or that of your GPU. Usage: dotnet run MODEL.gguf PROMPT
using System;
using LLama;
using LLama.Common;
using LLama.Native;

NativeApi.llama_empty_call();  // It loads llama.cpp.
Kernlet.Register();

var settings = new ModelParams(args[0]) { GpuLayerCount = 999 };
using var weights = LLamaWeights.LoadFromFile(settings);
var executor = new StatelessExecutor(weights, settings);
await foreach (var text in executor.InferAsync(args[1], new InferenceParams { MaxTokens = 32 })) Console.Write(text);
