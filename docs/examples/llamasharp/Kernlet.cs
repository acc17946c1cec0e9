// The one call that gives a .NET host of llama.cpp kernlet's GPUs.
using System;
using System.Runtime.InteropServices;

static class Kernlet {
  [DllImport("ggml-kernlet")] static extern int kl_ggml_register();
  [DllImport("kernlet")] static extern IntPtr kl_last_error();

  // Call it once llama.cpp's libraries are loaded, and before a model is. Without a usable GPU it prints the remedy.
  public static bool Register() {
    if (kl_ggml_register() == 0) return true;
    Console.Error.WriteLine(Marshal.PtrToStringUTF8(kl_last_error()));
    return false;
  }
}
