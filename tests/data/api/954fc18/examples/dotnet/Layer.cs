// layer.c in C#, through P/Invoke. The structs are those of the C headers.
using System;
using System.Runtime.InteropServices;

unsafe struct Tensor {
  public void* Data;
  public int Device, DeviceId, Dtype;
  public short Rank, Strided;
  public fixed long Shape[8];
  public fixed long Strides[8];

  public static Tensor Matrix(float* data, long rows, long columns) {
    var tensor = new Tensor { Data = data, Dtype = 0x12002, Rank = 2 };  // KL_F32
    tensor.Shape[0] = rows;
    tensor.Shape[1] = columns;
    return tensor;
  }
}

unsafe struct Quantized {
  public const int MaxParts = 12;
  public uint Size, Flags;
  public int Format, BlockSize, BlockRows, ScaleDtype;
  public Tensor View;
  public fixed long Parts[2 * MaxParts];  // Each is an address and its bytes.
}

static unsafe class Layer {
  [DllImport("kernlet")] static extern IntPtr kl_last_error();
  [DllImport("kernlet")] static extern int kl_context_create(void* options, out IntPtr context);
  [DllImport("kernlet")] static extern int kl_context_destroy(IntPtr context);
  [DllImport("kernlet")] static extern int kl_context_device(IntPtr context, out int device, out int id);
  [DllImport("kernlet")] static extern int kl_allocate(IntPtr context, int device, long bytes, long* data);
  [DllImport("kernlet")] static extern int kl_quantized_init(Quantized* q, string format);
  [DllImport("kernlet")] static extern int kl_quantize(IntPtr context, Tensor* x, Quantized* q, void* options, void* call);
  [DllImport("kernlet")]
  static extern int kl_matmul(IntPtr context, Tensor* x, Quantized* w, Tensor* y, void* options, void* call);

  static void Check(int status) {
    if (status != 0) throw new InvalidOperationException(Marshal.PtrToStringUTF8(kl_last_error()));
  }

  static void Main() {
    const int N = 256, K = 512;
    float[] weights = new float[N * K], input = new float[K], output = new float[N];
    for (int i = 0; i < N * K; ++i) weights[i] = i / K;
    for (int k = 0; k < K; ++k) input[k] = 1.0F / K;

    Check(kl_context_create(null, out IntPtr context));
    try {
      fixed (float* pinnedWeights = weights, pinnedInput = input, pinnedOutput = output) {
        Tensor dense = Tensor.Matrix(pinnedWeights, N, K);
        var w = new Quantized { Size = (uint)sizeof(Quantized), View = dense };
        Check(kl_context_device(context, out w.View.Device, out w.View.DeviceId));
        Check(kl_quantized_init(&w, "nf4"));
        for (int i = 0; i < Quantized.MaxParts; ++i)
          Check(kl_allocate(context, w.View.Device, w.Parts[2 * i + 1], w.Parts + 2 * i));
        Check(kl_quantize(context, &dense, &w, null, null));

        Tensor x = Tensor.Matrix(pinnedInput, 1, K), y = Tensor.Matrix(pinnedOutput, 1, N);
        Check(kl_matmul(context, &x, &w, &y, null, null));
        Console.WriteLine("y[42] = {0}, on the {1}", output[42], w.View.Device == 2 ? "GPU" : "CPU");
      }
    } finally {
      kl_context_destroy(context);  // It frees the weights too.
    }
  }
}
