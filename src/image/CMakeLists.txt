find_package(CURL REQUIRED)
find_package(GIF 5.1 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PkgConfig REQUIRED)
pkg_check_modules(IMAGE_CODECS REQUIRED IMPORTED_TARGET libexif libpng libturbojpeg>=2.1 libwebpdemux)

hadal_library(image PUBLIC hadal_base
  PRIVATE CURL::libcurl GIF::GIF OpenSSL::Crypto PkgConfig::IMAGE_CODECS)
