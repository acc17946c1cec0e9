#!/bin/sh
# Needs the .NET 8 SDK. The example takes the core alone, then a plugin, and is also published for one runtime.
. "$(dirname "$0")/common.sh"

export NUGET_PACKAGES="$work/packages" DOTNET_CLI_HOME="$work" DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_NOLOGO=1
cp -r "$examples/dotnet" layer
cd layer
build() {
  rm -rf bin obj out
  dotnet "$@" --source "$dist" --disable-build-servers -p:UseAppHost=false -p:NuGetAudit=false --output out > log || ! cat log
}

build build
test "$(dotnet out/Layer.dll)" = "y[42] = 42, on the CPU"
sed -i s/kernlet-core/kernlet-sm90/ Layer.csproj
build build
with_gpu 9.0 dotnet out/Layer.dll | grep -F "on the GPU"
build publish --runtime linux-x64 --no-self-contained -p:EnableRuntimePackDownload=false -p:DisableTransitiveFrameworkReferenceDownloads=true
with_gpu 9.0 dotnet out/Layer.dll | grep -F "on the GPU"
test "$(find out -name '*kernlet*.*' | sort | xargs)" = "out/kernlet/kernlet-sm90.so out/libkernlet.so out/libkernlet_files.so"
sed -i s/kernlet-sm90/kernlet-core/ Layer.csproj
build build
with_gpu 9.0 dotnet out/Layer.dll 2>&1 | grep -F "install the package kernlet-sm90"
