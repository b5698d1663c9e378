# Sourced by run.sh, from the repository's root. It needs Debian on x86-64, and micromamba.
# It installs Windows Python with torch under Wine, and a Linux Python of the same version with the build tools.
scripts/debian-packages cmake llvm ninja-build wine wine64

env=$PWD/.venvs/windows
linux=$env/linux
windows="$env/Pythön 3.12"  # a space and an accent, as in many a user's folder

export WINEPREFIX=$env/prefix WINEDEBUG=-all PIP_ROOT_USER_ACTION=ignore
unset PYTHONDONTWRITEBYTECODE  # or every process would compile torch anew
# Wine 8 lacks parts of WMI, of the C runtime and of the calls that OpenMP makes to pin threads.
export WINEDLLOVERRIDES="mscoree=;mshtml=;wbemprox=;ucrtbase=n,b" KMP_AFFINITY=disabled

# Under Wine, Python can start with pipes for its streams, but not with every kind of file.
windows_python() { wine "$windows/python.exe" "$@" </dev/null 2>&1 | cat; }
windows_install() {
  "$linux/bin/python" -m pip install -q --platform win_amd64 --python-version 3.12 --only-binary=:all: \
    --no-compile --upgrade --target "$windows/Lib/site-packages" "$@"
}

if [ ! -e "$env/ready" ]; then
  rm -rf "$env"
  micromamba create -qy -p "$linux" -c conda-forge python=3.12 pip
  "$linux/bin/python" -m pip install -q --no-compile scikit-build-core nanobind ziglang==0.16.0
  micromamba create -qy -p "$env/python" -c conda-forge --platform win-64 python=3.12
  rm -rf "$env/python/lib"  # it holds packages for Linux, and Wine would confuse it with Lib
  mv "$env/python" "$windows"
  # pip evaluates the markers of dependencies for Linux, so torch's are named here.
  # Later releases of safetensors need bcryptprimitives.dll, which Wine 8 lacks.
  windows_install --no-deps torch==2.13.0
  windows_install colorama einops filelock fsspec jinja2 matplotlib networkx numpy packaging pip psutil pytest \
    safetensors==0.4.2 setuptools sympy tqdm typing-extensions
  # shutil calls this function if Python has it, and Wine 8 does not.
  echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >"$windows/Lib/site-packages/wine.pth"
  winecfg -v win10 2>/dev/null
  # A crash must end the process, and not wait for a debugger.
  wine reg delete 'HKLM\Software\Microsoft\Windows NT\CurrentVersion\AeDebug' /v Debugger /f </dev/null 2>&1 | cat >/dev/null
  touch "$env/ready"
fi
